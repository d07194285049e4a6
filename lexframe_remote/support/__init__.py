"""What every stage uses: files, the cache, progress and the checks of arguments."""
