"""Compiles a whole edge program, with any operations within its rows, into one loop.

The loop takes a *tile* of 16 edges at a time, and fills whole vectors whatever the rows' shapes.
A vector runs *along* the last axis of a wide row, as that lies in memory. Otherwise it runs
*across* the edges, with one lane for each, and the row is transposed as it enters and leaves.
"""
