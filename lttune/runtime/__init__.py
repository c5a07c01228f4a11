"""The public calls, the policy that chooses a plan, and the launches that it binds."""
