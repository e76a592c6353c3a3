"""What every stage stands on: errors, files, processes and hardware."""
