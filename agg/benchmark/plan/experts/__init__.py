"""Which experts a row's tokens go to, and what that asks of each rank."""
