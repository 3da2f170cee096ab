"""Devices, sharding, the processes of a job, and files that are safe to interrupt and to resume."""
