"""Mechanisms with no policy: host memory, streams, transfers, queues and the native workers."""
