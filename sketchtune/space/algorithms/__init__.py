"""Rewrites that offer another algorithm for a program, each as sketches of its own."""
