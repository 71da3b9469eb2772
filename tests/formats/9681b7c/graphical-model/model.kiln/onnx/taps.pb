:
b
block0