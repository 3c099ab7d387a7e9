"""Shows things to people: progress on a terminal, and text from models made safe to print."""
