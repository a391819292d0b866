"""The TrainerMon tab in TensorBoard."""
