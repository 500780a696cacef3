"""The values that the other layers share: devices, the container, findings and the record."""
