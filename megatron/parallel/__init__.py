"""The device mesh, its collectives and sharded layers."""
