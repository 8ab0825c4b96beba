"""Penstock beside nginx and HAProxy, as ratios from short laps that take turns."""
