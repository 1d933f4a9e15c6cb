"""Benchmarks, reports and other tools around spiking_td7.py."""
