# CHAINWRIGHT_MODEL=ollama/qwen3:8b chainwright run size-wing '{"mass_kg": 1100}' --max-model-calls 20
objective: The wing that needs the least power to cruise, and stalls at no more than 25 m/s
domain: AERONAUTICS
task_type: OPTIMIZATION
constraints:
  vary: {wing_area_m2: [10, 40], aspect_ratio: [5, 10]}
  minimize: power_required_w
  require: {stall_speed_m_s: {max: 25}}
  max_evaluations: 12
  proposer: propose-wings  # Without this line, the built-in search chooses the trials.
