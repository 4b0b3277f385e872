"""Decides what stays on the device. Nothing here touches one."""
