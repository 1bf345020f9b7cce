"""Tensor parallelism: one engine, whose model and adapters are spread over several processes.

Rank 0, the leader, is the only one that schedules, samples or places adapters. The followers do
what it says, so there are no two decisions that could differ.
"""
