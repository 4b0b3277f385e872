"""Works out what fits where, and how long a step takes."""
