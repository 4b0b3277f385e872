"""What parity tests share: small models, and the comparison of a stock run with an offloaded one."""
