"""Families of programs. Each is a function that takes a `Draw`, and returns one program of its kind."""
