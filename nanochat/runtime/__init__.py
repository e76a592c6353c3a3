"""What every stage stands on: messages, files, the workspace and its logbook, hardware, processes and downloads."""
