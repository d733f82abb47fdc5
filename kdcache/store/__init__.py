"""The cache on disk: manifest, sample table, shards and commit records. Needs no torch."""
