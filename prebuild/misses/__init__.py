"""What follows a miss: explaining it, reporting it, and building the op or waiting for a worker."""
