"""What the pages and Prometheus read from the warehouse, in bounded time and memory."""
