"""Data for a first try: drawn tissue, and a real stack to download."""
