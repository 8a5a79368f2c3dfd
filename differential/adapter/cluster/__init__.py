"""Deployments of several processes: tensor-parallel ranks, pipeline stages, and prefill and decode servers."""
