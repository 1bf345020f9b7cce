"""`s3://`, `gs://` and `az://` sources, and the clients for those object stores."""
