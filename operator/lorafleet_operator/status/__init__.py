"""What the operator writes: status, events and the pools' records."""
