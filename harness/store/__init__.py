"""The folder of stored runs, and the migrations that read earlier formats."""
