"""What runs inside a rank: finding its place in the job, its device and its peers."""
