"""What a fusion group is, and how a fused model stores it. Every stage reads this; it reads no stage."""
