"""Tabular data: reads files into cells, infers column types, and encodes the columns as features."""
