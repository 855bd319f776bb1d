"""Attention by ranks that each hold some of the queries, while the keys pass from rank to rank."""
