"""Records a user's decisions about a Run or a Work."""
