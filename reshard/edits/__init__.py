"""What a job changes in its source as it reads it. Each edit makes one checkpoint of another, from headers."""
