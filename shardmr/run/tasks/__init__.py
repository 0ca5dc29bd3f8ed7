"""What every kind of task shares: the job's options, running ops over one part, and failed samples."""
