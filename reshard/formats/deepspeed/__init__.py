"""DeepSpeed: ZeRO's partitions are read, and its universal checkpoint is read and written."""
