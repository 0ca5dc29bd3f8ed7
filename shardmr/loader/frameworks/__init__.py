"""Makes a loader or a stream work inside Lightning and Accelerate. Neither is imported unless the user has done so."""
