"""How one rank reads what another holds, outside of any collective."""
