"""What nodes missed: the reports that they leave in a cache, and how far the workers have got with each."""
