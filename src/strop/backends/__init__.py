"""A back end turns a schedule into code for one kind of device."""
