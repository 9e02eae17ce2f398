"""What calls cost: the link between the models and the extension's running estimates."""
