"""Libraries of experts on one base model (Jang et al., 2023): storage, training, retrieval, merging."""
