"""Tables beside the shards: Parquet, Arrow, JSONL, CSV and TSV. Only this folder needs pyarrow."""
