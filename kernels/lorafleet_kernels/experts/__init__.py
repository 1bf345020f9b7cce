"""A mixture of experts: choosing them, and their products with each token's own adapter."""
