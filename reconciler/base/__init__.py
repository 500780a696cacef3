"""What every layer uses: errors, bounded files, child processes, threads and text escaping."""
