"""Which rank this is, its groups, and the transport that each group takes."""
