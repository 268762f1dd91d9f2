"""Compiles a whole edge program, with any operations within its rows, into one loop.

The loop takes a *tile* of 16 edges at a time, and holds each element of a row as a vector with one
lane for each edge. So rows of any shape use whole vectors, and an operation within a row never
moves data between lanes. Rows are transposed as they enter and leave.
"""
