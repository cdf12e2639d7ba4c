"""Rows that are added up in bags, which is also the gradient of every gather of rows."""
