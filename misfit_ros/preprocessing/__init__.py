"""The pipeline stages that need no network: decoding, camera health, tone mapping, image motion and alignment."""
