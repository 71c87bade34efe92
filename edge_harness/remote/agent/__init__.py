"""The agent: the program that `ssh` starts on a board, before anything is installed there.

Its source is sent over the connection. It needs only the standard library of Python 3.8.
"""
