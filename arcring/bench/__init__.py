"""Benchmarks, the baselines that they run against, and checks against a plain reference. See docs/performance.md."""
