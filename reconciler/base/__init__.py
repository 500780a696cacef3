"""What every layer uses: errors, bounded files, child processes, threads, waiting and text."""
