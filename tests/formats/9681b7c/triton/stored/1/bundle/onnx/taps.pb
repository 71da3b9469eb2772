:b
block0b
block1