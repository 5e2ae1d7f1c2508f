"""From a target environment to published wheels. `build.Build` tells the story in order."""
