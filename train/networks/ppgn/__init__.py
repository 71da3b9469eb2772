"""PPGN: provably powerful graph networks."""
